"""Git, as Shepherd runs it: trusting nothing that an agent can write."""
