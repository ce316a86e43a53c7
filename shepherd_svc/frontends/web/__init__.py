"""The web pages. They are made on the server, from the same code as the commands."""
