"""MiniMax-M2.x (`minimax_m2`)."""
