"""The searches, their starts and budgets, and the choice among what they found."""
