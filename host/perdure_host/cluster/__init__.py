"""Many hosts on one database: which holds which agents, and how a request reaches that host."""
