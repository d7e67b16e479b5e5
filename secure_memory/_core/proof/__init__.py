"""What shows that the vault did as it says: checkpoints, receipts, the log and the deep check."""
