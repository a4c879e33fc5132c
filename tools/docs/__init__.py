"""Generate and check pages of the manual."""
