"""What a model can say about itself: its error, its best settings, and when to doubt it."""
