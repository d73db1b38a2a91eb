"""Which jobs start, and when. The negotiator runs this for real, and the aggregator runs it to look ahead."""
