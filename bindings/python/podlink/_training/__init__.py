"""What podlink.torch is made of. `epochs` and `addresses` import no torch, and the rest do."""
