// Package schedule makes and prunes VolumeSnapshots, as annotations on a claim or its namespace ask.
//
// Every controller replica runs it, with no election. A snapshot's name follows from its claim and its turn,
// so the API server lets only one replica make it.
package schedule

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/volume"
)

// The annotations. Each is read from the claim, or else from its namespace.
const (
	ScheduleAnnotation = "palisade.rbd.csi/snapshot-schedule"
	KeepAnnotation     = "palisade.rbd.csi/snapshot-keep"
	ClassAnnotation    = "palisade.rbd.csi/snapshot-class"
)

// mostKept leaves room under the default of --max-snapshots, for the next snapshot and for the user's own.
const mostKept = 400

// setting is one annotation's value, and where it was found.
type setting struct{ key, value, source string }

func (s setting) errorf(format string, args ...any) error {
	return fmt.Errorf("the annotation %s of %s is %.64q: %s", s.key, s.source, s.value, fmt.Sprintf(format, args...))
}

// settings are the annotations that apply to one claim.
type settings struct{ schedule, keep, class setting }

// settingsOf takes nil for a namespace that is not known.
func settingsOf(claim *corev1.PersistentVolumeClaim, namespace *corev1.Namespace) settings {
	find := func(key string) setting {
		if value, found := claim.Annotations[key]; found || namespace == nil {
			return setting{key, volume.Clean(value), "the claim"}
		}
		return setting{key, volume.Clean(namespace.Annotations[key]), "its namespace"}
	}
	return settings{find(ScheduleAnnotation), find(KeepAnnotation), find(ClassAnnotation)}
}

func (s settings) off() bool {
	return slices.Contains([]string{"", "off", "never", "none", "false", "no"}, strings.ToLower(s.schedule.value))
}

// policy is settings that have been checked.
type policy struct {
	turns turns
	keep  int
	// class is empty for the driver's default.
	class string
}

// parse has no default for the number to keep: a misspelt annotation would then delete snapshots.
func (s settings) parse() (policy, error) {
	turns, err := parseTurns(s.schedule.value)
	if err != nil {
		return policy{}, s.schedule.errorf(`%v; allowed are cron lines such as "30 2 * * *", @daily, @every 90m, and off`, err)
	}
	if s.keep.value == "" {
		return policy{}, fmt.Errorf("the annotation %s is missing: it says how many snapshots to keep", KeepAnnotation)
	}
	keep, err := strconv.Atoi(s.keep.value)
	if err != nil || keep < 1 || keep > mostKept {
		return policy{}, s.keep.errorf("allowed are whole numbers from 1 to %d", mostKept)
	}
	if s.class.value != "" && !volume.IsWord(s.class.value) {
		return policy{}, s.class.errorf("allowed is the name of a VolumeSnapshotClass")
	}
	return policy{turns: turns, keep: keep, class: s.class.value}, nil
}
