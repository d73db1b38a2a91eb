"""batchbus lml"""
