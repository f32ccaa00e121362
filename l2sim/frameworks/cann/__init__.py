"""What CANN's own matmul operators would do with a problem. docs/cann.md gives the rules' sources."""
