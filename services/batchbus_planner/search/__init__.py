"""The search for a reservation's place, and for repairs. Nothing else searches: the negotiator only checks."""
