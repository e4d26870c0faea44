"""A rank whose model is Python's. muon-worker becomes this process, and runs its loop here."""
