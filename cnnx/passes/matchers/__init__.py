"""Pattern matchers that several passes share."""
