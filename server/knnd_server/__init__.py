"""The knnd server. A request runs down api -> models -> predict, search and store."""
