package admin

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/duration"
)

// page is a report as people read it.
type page struct{ strings.Builder }

func (p *page) line(text string) { p.WriteString(printable(text) + "\n") }

// gap separates what follows from what came before, if anything did.
func (p *page) gap() {
	if p.Len() > 0 {
		p.WriteString("\n")
	}
}

// table aligns its rows, and prints nothing if there are none. The header may be nil.
func (p *page) table(header []string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	p.gap()
	if header != nil {
		rows = append([][]string{header}, rows...)
	}
	columns := tabwriter.NewWriter(p, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = cmp.Or(printable(cell), "-")
		}
		_, _ = fmt.Fprintln(columns, strings.Join(cells, "\t")) // a Builder never fails
	}
	_ = columns.Flush()
}

// list prints a title and its items, or nothing if there are none.
func (p *page) list(title string, items []string) {
	if len(items) == 0 {
		return
	}
	p.gap()
	p.line(title)
	for _, item := range items {
		p.line("  - " + item)
	}
}

// printable keeps other people's text, such as a lock id, from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func ago(age time.Duration) string { return duration.HumanDuration(max(age, 0)) + " ago" }

func quantity(bytes int64) *resource.Quantity { return resource.NewQuantity(bytes, resource.BinarySI) }

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
