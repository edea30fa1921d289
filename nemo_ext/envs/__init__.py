"""The code that the policy interacts with and is scored by: rewards, tools, environments and users' agents."""
