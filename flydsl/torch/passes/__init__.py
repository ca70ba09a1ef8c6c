"""Rewrites of Dynamo's and ATen's graphs, before they are translated."""
