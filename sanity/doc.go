// Package sanity runs csi-sanity against the driver on the lab.
package sanity
