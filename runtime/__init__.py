"""Runs any compiled spec: it schedules, holds the cache, samples and detokenises, and knows no architecture."""
