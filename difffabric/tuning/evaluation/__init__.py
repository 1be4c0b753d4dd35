"""Running candidates over scenarios, conditions and seeds, and scoring what comes back."""
