"""What `dinfer serve` is made of: gateways, repositories and the coordinator."""
