package bench

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

// sample is one quantity, measured several times.
type sample []float64

func (s sample) quantile(q float64) float64 {
	sorted, at := slices.Sorted(slices.Values(s)), q*float64(len(s)-1)
	low, high := sorted[int(at)], sorted[int(math.Ceil(at))]
	return low + (high-low)*(at-math.Floor(at))
}

func (s sample) median() float64 { return s.quantile(0.5) }

// time adds how long work takes, in milliseconds.
func (s *sample) time(work func()) {
	started := time.Now()
	work()
	*s = append(*s, float64(time.Since(started))/float64(time.Millisecond))
}

// format gives the median, and the middle half of the values.
func (s sample) format(unit string) string {
	number := func(value float64) string {
		if value < 20 {
			return fmt.Sprintf("%.1f", value)
		}
		return fmt.Sprintf("%.0f", value)
	}
	if len(s) == 1 {
		return number(s[0]) + " " + unit
	}
	return fmt.Sprintf("%s %s (%s–%s)", number(s.median()), unit, number(s.quantile(0.25)), number(s.quantile(0.75)))
}

// aim is what Palisade's median should be to the baseline's.
type aim struct {
	text  string
	judge func(ratio float64) (shown float64, met bool)
}

func within(factor float64) aim {
	return aim{fmt.Sprintf("at most %gx", factor), func(ratio float64) (float64, bool) { return ratio, ratio <= factor }}
}

func atLeast(factor float64) aim {
	return aim{fmt.Sprintf("at least %gx", factor), func(ratio float64) (float64, bool) { return ratio, ratio >= factor }}
}

func faster(factor float64) aim {
	return aim{fmt.Sprintf("%gx faster", factor), func(ratio float64) (float64, bool) { return 1 / ratio, 1/ratio >= factor }}
}

// none is for a row that only informs.
var none = aim{"", func(ratio float64) (float64, bool) { return ratio, true }}

// table is the report, in Markdown.
type table struct{ rows []string }

var results = &table{}

// add reports a comparison, unless its baseline was not measured.
func (t *table) add(what, unit string, ours sample, baseline string, theirs sample, goal aim) {
	if len(theirs) == 0 {
		return
	}
	ratio, met := goal.judge(ours.median() / theirs.median())
	if !met {
		goal.text += ": **missed**"
	}
	t.rows = append(t.rows, fmt.Sprintf("| %s | %s | %s | %s | %.2f | %s |\n", what, ours.format(unit), baseline, theirs.format(unit), ratio, goal.text))
}

func (t *table) String() string {
	if len(t.rows) == 0 {
		return ""
	}
	return "\n| What | Palisade | Baseline | Its figure | Ratio | Aim |\n|---|---|---|---|---|---|\n" + strings.Join(t.rows, "")
}
