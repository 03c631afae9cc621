// Package storage tests what people do with volumes every day, on the lab:
// filesystems, snapshots, clones, capacity, health, and the classes that they bring.
package storage
