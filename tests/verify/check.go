// Checks a secure-memory log with Go's sumdb packages and none of secure-memory's code.
// It reads the Ed25519 line of a checkpoint, and skips the ML-DSA line.
//
//	check export      KEY CHECKPOINT EVENTS
//	check inclusion   KEY CHECKPOINT INDEX EVENT [HASH...]
//	check consistency KEY CHECKPOINT EARLIER [HASH...]
//
// INDEX is a number, each HASH is a step of the proof in base64, and the other arguments are files.
package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func check(err error) {
	if err != nil {
		fmt.Println("rejected:", err)
		os.Exit(1)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func open(path string, key note.Verifier) tlog.Tree {
	body := strings.Split(must(note.Open(must(os.ReadFile(path)), note.VerifierList(key))).Text, "\n")
	if len(body) != 4 || !strings.HasPrefix(body[0], key.Name()+"/") {
		check(fmt.Errorf("%s is not a checkpoint of this log", path))
	}
	return tlog.Tree{N: must(strconv.ParseInt(body[1], 10, 64)), Hash: must(tlog.ParseHash(body[2]))}
}

func hashes(steps []string) (proof []tlog.Hash) {
	for _, step := range steps {
		proof = append(proof, must(tlog.ParseHash(step)))
	}
	return proof
}

func treeOf(path string) (tree tlog.Tree) {
	var stored []tlog.Hash
	reader := tlog.HashReaderFunc(func(indexes []int64) (found []tlog.Hash, err error) {
		for _, index := range indexes {
			found = append(found, stored[index])
		}
		return found, nil
	})
	for lines := bufio.NewReader(must(os.Open(path))); ; tree.N++ {
		line, err := lines.ReadBytes('\n')
		if err == io.EOF && len(line) == 0 {
			return tlog.Tree{N: tree.N, Hash: must(tlog.TreeHash(tree.N, reader))}
		}
		check(err)
		stored = append(stored, must(tlog.StoredHashes(tree.N, line[:len(line)-1], reader))...)
	}
}

func main() {
	if len(os.Args) < 5 {
		check(fmt.Errorf("see the top of check.go for the arguments"))
	}
	firstLine, _, _ := strings.Cut(string(must(os.ReadFile(os.Args[2]))), "\n")
	key := must(note.NewVerifier(firstLine))
	tree, rest := open(os.Args[3], key), os.Args[4:]
	switch mode := os.Args[1]; {
	case mode == "export":
		if treeOf(rest[0]) != tree {
			check(fmt.Errorf("the events are not those of the checkpoint"))
		}
	case mode == "inclusion" && len(rest) > 1:
		leaf := tlog.RecordHash(bytes.TrimSuffix(must(os.ReadFile(rest[1])), []byte("\n")))
		check(tlog.CheckRecord(hashes(rest[2:]), tree.N, tree.Hash, must(strconv.ParseInt(rest[0], 10, 64)), leaf))
	case mode == "consistency":
		earlier := open(rest[0], key)
		check(tlog.CheckTree(hashes(rest[1:]), tree.N, tree.Hash, earlier.N, earlier.Hash))
	default:
		check(fmt.Errorf("see the top of check.go for the arguments"))
	}
	fmt.Println("accepted")
}
