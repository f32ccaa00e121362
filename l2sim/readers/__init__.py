"""Files that users bring: shape lists, model configurations, profiles and measurements."""
