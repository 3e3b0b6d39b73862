"""Addresses, subcubes, networks, routes, broadcast trees and embeddings. Pure."""
