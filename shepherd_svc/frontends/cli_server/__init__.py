"""The CLI server: lasting sessions that many clients share."""
