"""Pictures of results, and the Perfetto trace."""
