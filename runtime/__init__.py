"""The runtime runs any compiled spec. It schedules, holds the cache and samples, and knows no architecture."""
