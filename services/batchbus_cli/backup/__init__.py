"""batchbus backup, restore and recover"""
