"""Methods that learn from what a judge, or the policy itself, thinks of a reply."""
