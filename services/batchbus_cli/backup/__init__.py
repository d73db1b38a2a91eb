"""batchbus backup and batchbus restore"""
