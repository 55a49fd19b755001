"""Generating and scoring on vLLM servers, which are reached over HTTP and never imported.

Start reading at `servers.Servers`, which decides what runs where.
"""
