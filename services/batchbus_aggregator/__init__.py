"""The aggregator: folds the events into views and answers every read."""
