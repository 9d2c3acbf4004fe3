"""What the blocking and the async client share: each method is written once, as steps."""
