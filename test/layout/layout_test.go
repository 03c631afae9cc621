// Package layout holds the code to the layout that CONTRIBUTING.md describes.
package layout

import (
	"fmt"
	"go/ast"
	"go/types"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/tools/go/packages"
)

const module = "github.com/palisade-csi/palisade/"

// rows are the folders of the driver from the top down. A package imports only from its own folder and lower rows.
var rows = [][]string{
	{"cmd/palisade"},
	{"driver", "controller", "node"},
	{"internal/admin", "internal/metrics"},
	{"internal/kube"},
	{"internal/catalog", "internal/keys"},
	{"internal/cephcsi"},
	{"internal/backend"},
	{"internal/datapath"},
	{"internal/state"},
	{"internal/fencing"},
	{"internal/ceph"},
	{"internal/host"},
	{"internal/volume", "internal/stopwatch", "internal/keyed", "internal/failpoint", "internal/release"},
}

// beside are the folders that the driver never imports.
var beside = []string{"cmd/palisade-lab", "cmd/palisade-ceph", "internal/bundled", "internal/cephdeploy", "internal/lab"}

// confined names the only folders that may import a library, or a part of one.
var confined = map[string][]string{
	"github.com/ceph/go-ceph":                {"internal/ceph"},
	"github.com/container-storage-interface": {"driver", "controller", "node", "internal/volume/csiconv"},
	"github.com/hashicorp/vault":             {"internal/keys"},
	"k8s.io/client-go/rest":                  {"internal/kube"},
	"k8s.io/client-go/tools":                 {"internal/kube"},
}

// pure are the packages that the exhaustive check runs, so they may reach nothing outside the process.
var pure = []string{"internal/fencing", "internal/fencing/record", "internal/ceph/entity", "internal/volume", "internal/stopwatch"}

var load = sync.OnceValues(func() ([]*packages.Package, error) {
	mode := packages.NeedName | packages.NeedImports | packages.NeedSyntax | packages.NeedTypes | packages.NeedTypesInfo
	return packages.Load(&packages.Config{Mode: mode, Dir: "../..", BuildFlags: []string{"-trimpath"}},
		"./cmd/palisade", "./driver", "./controller/...", "./node/...", "./internal/...")
})

// driverPackages returns the packages that the driver is built from, without their tests, by folder.
func driverPackages(t *testing.T) map[string]*packages.Package {
	t.Helper()
	loaded, err := load()
	if err != nil || len(loaded) == 0 || packages.PrintErrors(loaded) > 0 {
		t.Fatalf("the packages do not load: %v", err)
	}
	byFolder := map[string]*packages.Package{}
	for _, pkg := range loaded {
		if folder := strings.TrimPrefix(pkg.PkgPath, module); within(folder, beside...) == "" {
			byFolder[folder] = pkg
		}
	}
	return byFolder
}

// within returns the one of the folders that has the path, or "".
func within(path string, folders ...string) string {
	for _, folder := range folders {
		if strings.HasPrefix(path+"/", folder+"/") {
			return folder
		}
	}
	return ""
}

func rowOf(folder string) int {
	return slices.IndexFunc(rows, func(row []string) bool { return within(folder, row...) != "" })
}

func TestImportsPointDown(t *testing.T) {
	for folder, pkg := range driverPackages(t) {
		row := rowOf(folder)
		if row < 0 {
			t.Errorf("%s has no row: give it one, here and in CONTRIBUTING.md", folder)
			continue
		}
		for path := range pkg.Imports {
			imported, ours := strings.CutPrefix(path, module)
			if ours && rowOf(imported) <= row && within(imported, within(folder, rows[row]...)) == "" {
				t.Errorf("%s imports %s, which is not below it", folder, imported)
			}
			for library, allowed := range confined {
				if within(path, library) != "" && within(folder, allowed...) == "" {
					t.Errorf("%s imports %s, which is only for %s", folder, path, strings.Join(allowed, ", "))
				}
			}
		}
	}
}

func TestTheProtocolReachesNothingOutside(t *testing.T) {
	all := driverPackages(t)
	for _, folder := range pure {
		for path := range all[folder].Imports {
			imported, ours := strings.CutPrefix(path, module)
			impure := ours && !slices.Contains(pure, imported) && imported != "internal/failpoint"
			if impure || slices.Contains([]string{"os", "os/exec", "net", "syscall", "runtime/cgo"}, path) {
				t.Errorf("%s imports %s", folder, path)
			}
		}
	}
}

func TestTheRulesReadNoClock(t *testing.T) {
	pkg := driverPackages(t)["internal/fencing/record"]
	for name, used := range pkg.TypesInfo.Uses {
		function, isFunction := used.(*types.Func)
		if isFunction && slices.Contains([]string{"time.Now", "time.Since", "time.Until"}, function.FullName()) {
			t.Errorf("%s: %s", pkg.Fset.Position(name.Pos()), function.FullName())
		}
	}
}

func TestTheRecordChangesOnlyThroughItsRules(t *testing.T) {
	for folder, pkg := range driverPackages(t) {
		if folder == "internal/fencing/record" {
			continue
		}
		for _, file := range pkg.Syntax {
			for node := range ast.Preorder(file) {
				for _, target := range changedBy(pkg.TypesInfo, node) {
					if insideRecord(pkg.TypesInfo, target) {
						t.Errorf("%s changes %s: add a rule to package record", pkg.Fset.Position(target.Pos()), types.ExprString(target))
					}
				}
			}
		}
	}
}

// changedBy returns what a statement assigns to, or a call may change through its receiver's address.
func changedBy(info *types.Info, node ast.Node) []ast.Expr {
	switch node := node.(type) {
	case *ast.AssignStmt:
		return node.Lhs
	case *ast.IncDecStmt:
		return []ast.Expr{node.X}
	case *ast.SelectorExpr:
		if method := info.Selections[node]; method != nil && method.Kind() == types.MethodVal {
			receiver := method.Obj().Type().(*types.Signature).Recv().Type()
			if isPointer(receiver) && !isPointer(info.TypeOf(node.X)) {
				return []ast.Expr{node.X}
			}
		}
	}
	return nil
}

func isPointer(t types.Type) bool {
	_, is := t.(*types.Pointer)
	return is
}

// insideRecord reports whether an expression is a part of a record, or of a holder or snapshot that one has handed out.
func insideRecord(info *types.Info, expr ast.Expr) bool {
	var whole ast.Expr
	switch expr := ast.Unparen(expr).(type) {
	case *ast.SelectorExpr:
		whole = expr.X
	case *ast.IndexExpr:
		whole = expr.X
	case *ast.StarExpr:
		whole = expr.X
	default:
		return false
	}
	parts := []string{"fencing/record.Record", "fencing/record.Holder", "fencing/record.Client", "volume.Snapshot"}
	part, isOurPointer := strings.CutPrefix(fmt.Sprint(info.TypeOf(whole)), "*"+module+"internal/")
	return isOurPointer && slices.Contains(parts, part) || insideRecord(info, whole)
}
