"""What a live server tells of itself, in the log and in the record that `observing` reads."""
