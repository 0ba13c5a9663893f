"""The gRPC services and clients for engines and peers, and the loop that runs the cores."""
