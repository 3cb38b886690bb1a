"""Commands that measure a model or report on it."""
