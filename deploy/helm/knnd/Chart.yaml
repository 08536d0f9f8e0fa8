apiVersion: v2
name: knnd
description: A k-nearest-neighbour service with the answers of float64 brute force
version: 0.1.0
appVersion: 0.1.0
