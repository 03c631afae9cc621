package chaos

import (
	"errors"
	"html/template"
	"os"
	"path/filepath"
	"sync"
	"time"
)

// timeline is everything that happened in a run, in lanes.
type timeline struct {
	start time.Time

	mu    sync.Mutex
	lanes map[string][]*span
}

type span struct {
	Class, What, Outcome string
	// From and Length are in seconds.
	From, Length float64
	Failed       bool
}

// begin opens a span, and returns what closes it.
func (t *timeline) begin(lane, class, what string) (end func(error)) {
	s := &span{Class: class, What: what, Outcome: "never ended", From: time.Since(t.start).Seconds()}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lanes == nil {
		t.lanes = map[string][]*span{}
	}
	t.lanes[lane] = append(t.lanes[lane], s)
	return func(err error) {
		t.mu.Lock()
		defer t.mu.Unlock()
		if s.Length, s.Outcome, s.Failed = time.Since(t.start).Seconds()-s.From, "OK", err != nil; s.Failed {
			s.Outcome = err.Error()
		}
	}
}

var page = template.Must(template.New("").Parse(`<!doctype html>
<meta charset="utf-8"><title>{{.Title}}</title>
<style>
body { font: 12px sans-serif; width: calc({{.Seconds}} * 30px + 300px) }
.lane { position: relative; height: 18px; border-bottom: 1px solid #eee }
.lane b { position: sticky; left: 0; z-index: 1; display: inline-block; width: 230px; background: #fff }
.lane i { position: absolute; left: calc(240px + var(--from) * 30px); width: calc(var(--length) * 30px); min-width: 2px;
  height: 16px; overflow: hidden; white-space: nowrap; font-style: normal; border-left: 1px solid #fff }
.call { background: #9cf } .pod { background: #8d8 } .fault { background: #fc6 }
.failed { box-shadow: inset 0 -4px #c00 } .lane .broken { background: #f00; min-width: 12px; z-index: 1 }
</style>
<h1>{{.Title}}</h1>
<p>From {{.Start}}, 30 pixels to the second. Calls are blue, I/O green and faults orange, and a red edge is an error. Point at one to read it.</p>
<pre>{{.Verdict}}</pre>
{{range $lane, $spans := .Lanes}}<div class="lane"><b>{{$lane}}</b>
{{range $spans}}<i class="{{.Class}}{{if .Failed}} failed{{end}}" style="--from:{{printf "%.2f" .From}};--length:{{printf "%.2f" .Length}}" title="{{printf "%.2f s, for %.2f s" .From .Length}}: {{.What}}: {{.Outcome}}">{{.What}}</i>
{{end}}</div>
{{end}}`))

func (t *timeline) write(path, title string, verdict error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	data := struct {
		Title, Start, Verdict string
		Seconds               int
		Lanes                 map[string][]*span
	}{Title: title, Start: t.start.Format(time.RFC3339Nano), Verdict: "No promise was broken.", Seconds: int(time.Since(t.start).Seconds())}
	if verdict != nil {
		data.Verdict = verdict.Error()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	data.Lanes = t.lanes
	return errors.Join(page.Execute(file, data), file.Close())
}
