"""The leaderboard: storage, ranking, tables and verification of entries."""
