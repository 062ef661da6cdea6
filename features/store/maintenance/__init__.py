"""Who may write to a store, and what may be deleted from it."""
