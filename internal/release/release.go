// Package release has the version that this source is, or will be released as.
package release

// Version is also the chart's, and the first in CHANGELOG.md.
const Version = "0.2.0"
