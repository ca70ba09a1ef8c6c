"""Running a translated graph."""
