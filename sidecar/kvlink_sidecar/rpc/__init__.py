"""The edge: gRPC services and clients, and the loop that carries out the cores' actions."""
