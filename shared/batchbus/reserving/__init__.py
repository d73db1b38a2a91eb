"""Where and when reservations go. The planner proposes with this, and the negotiator and dry runs use it too."""
