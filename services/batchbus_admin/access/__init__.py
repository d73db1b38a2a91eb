"""Who may reach a cluster: its certificates, its credentials, and what the NATS servers are told of them."""
