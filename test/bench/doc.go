// Package bench measures Palisade on the lab beside bare librbd, and beside any other CSI driver for RBD.
package bench
