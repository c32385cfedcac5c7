"""The rules of a run. Events and the time go in, decisions come out, and nothing does IO."""
