"""fastflow against its rivals and its floors. docs/benchmarks.md has the method."""
