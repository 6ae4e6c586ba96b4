"""The combined shape-intensity model of Cootes, Edwards and Taylor, with warps in place of landmarks."""
