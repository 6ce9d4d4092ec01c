"""Verifiers, their baselines, reranking and step scores."""
