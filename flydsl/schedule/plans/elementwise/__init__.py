"""Plans for regions in which each result needs only its own inputs."""
